"""Between text and tokens: the tokenizer, conversations, grammars, and the parser of replies."""
