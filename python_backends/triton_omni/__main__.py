from triton_omni.cli import main

main()
