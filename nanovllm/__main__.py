from nanovllm.cli import main

raise SystemExit(main())
