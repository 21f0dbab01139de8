from nbtrain.cli import main

raise SystemExit(main())
