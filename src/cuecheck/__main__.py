from cuecheck.cli import main

main()
