import pytest

from engine.cache.stores.catalog import Catalog
from engine.cache.stores.catalog_file import CatalogFile


def test_a_change_that_fails_in_mid_query_lets_go_of_the_lock(tmp_path):
    (file := CatalogFile(tmp_path / "catalog.sqlite")).change(Catalog.create)

    def fail(catalog):
        for _ in (rows := catalog._database.execute("SELECT name FROM sqlite_master")):
            raise ValueError(rows.rowcount)

    with pytest.raises(ValueError) as kept:
        file.change(fail)
    file.change(Catalog.all_keys)
    assert kept.traceback
