"""Which tokens a request may sample: grammars, budgets and barred words."""
