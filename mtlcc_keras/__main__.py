"""`python -m mtlcc_keras` is `mtlcc`."""

from mtlcc_keras.cli.main import main

main(prog_name="mtlcc")
