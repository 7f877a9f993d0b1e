from farhand.cli import main

main()
