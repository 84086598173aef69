"""`python -m safeclone` is the command line."""

from safeclone.cli import main

raise SystemExit(main())
