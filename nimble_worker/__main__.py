from nimble_worker.cli.main import main

main()
