from latentops.cli import main

raise SystemExit(main())
