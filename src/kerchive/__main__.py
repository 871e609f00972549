from kerchive.cli import main

main()
