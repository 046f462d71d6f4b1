def pytest_generate_tests(metafunc):
    """Generate one case for each directory in checkpoints/ and each model in parcels/."""
    reference_directory = metafunc.config.getoption("--reference-dir")
    cases = {
        "checkpoint": [path.parent for path in reference_directory.glob("checkpoints/*/expected.npz")],
        "parcel_case": [path for path in reference_directory.glob("parcels/*.npz") if path.stem != "schedule"],
    }
    # pytest skips a test without parameters. A directory may hold only one kind of case, but not none.
    assert any(cases.values()), f"--reference-dir {reference_directory} has no cases in checkpoints/ or parcels/."
    for name, paths in cases.items():
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, sorted(paths), ids=lambda path: path.stem, scope="module")
