from oddmul.cli import main

main()
