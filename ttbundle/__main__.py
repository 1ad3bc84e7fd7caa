from ttbundle.cli import main

main()
