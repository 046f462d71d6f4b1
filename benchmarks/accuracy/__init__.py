"""How well the models classify real data. `make accuracy` runs all but `clouds`."""
