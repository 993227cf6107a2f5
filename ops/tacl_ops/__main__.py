from tacl_ops.cli import main

main()
