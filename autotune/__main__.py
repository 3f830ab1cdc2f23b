from autotune.app.cli.main import main

main()
