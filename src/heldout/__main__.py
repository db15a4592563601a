from heldout.cli import main

raise SystemExit(main())
