import pandas as pd

from workbench.model.paths import bundled


def assert_renews(benchmark, recorded, but=()):
    """A notebook has recorded a number for each quantity that the manual can take from this benchmark."""
    published, found = (
        set(pd.read_csv(path).dropna(subset="value").query(f"benchmark == {benchmark!r}")["quantity"])
        for path in (bundled("data", "benchmarks", "measurements.csv"), recorded)
    )
    assert published
    assert published - found == set(but), published - found
