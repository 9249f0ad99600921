from torchbandit.cli import main

main()
