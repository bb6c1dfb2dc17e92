from repvit_deploy.cli.app import main

main()
