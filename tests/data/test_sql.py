import io
import shutil
from datetime import UTC, datetime, timedelta

import pytest

from projects import PASSWORD

parquet = pytest.importorskip("pyarrow.parquet")


@pytest.fixture
def orders(database, project):
    database.run("CREATE TABLE orders (name TEXT, id INTEGER PRIMARY KEY, at TIMESTAMP, price NUMERIC(8, 2))")

    def make(settings="", what='table = "orders"', cursor="id", **options):
        return project(settings, data=f'{{ sql = "{database.address}", {what}, cursor = "{cursor}" }}', **options)

    def add(*ids, at="2027-01-01 10:00:00"):
        database.run(
            "INSERT INTO orders (name, id, at, price) VALUES "
            + ", ".join(f"('r{each}', {each}, '{at}', 1.5)" for each in ids)
        )

    make.add = add
    return make


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    """A large table is read whole only when something is known to be amiss."""
    if request.param == "large":
        monkeypatch.setattr("tacl.sources.tables.tracker.AUDIT_SHARE", 1e-15)
        monkeypatch.setattr("tacl.sources.tables.sql.OVERLAP_ROWS", 2)


@pytest.mark.usefixtures("size")
@pytest.mark.parametrize("cursor", ["id", "at"])
def test_each_row_is_new_once_even_if_it_commits_late_with_a_lower_cursor(orders, cursor):
    own = orders(cursor=cursor)
    orders.add(10, 20, 30, 40)
    assert len(own.learn(100)) == 4
    for number, day in ((50, 1), (60, 5), (70, 6), (5, 1), (80, 7)):
        orders.add(number, at=f"2027-01-0{day} 10:00:00")
        assert own.learn(100) + own.learn(100) == [f"r{number}"]
    own.restart()
    orders.add(6)
    assert own.run()[1] == ["r6"]
    assert (own.look(100), own.view().alerts) == ([], ())


@pytest.mark.usefixtures("size")
def test_a_change_to_a_learnt_row_is_held_and_a_deletion_or_a_new_column_is_no_news(orders, database):
    own = orders(cursor="at")
    orders.add(1, 2, 3)
    own.learn(100)
    database.run("DELETE FROM orders WHERE id = 1", "ALTER TABLE orders ADD COLUMN note TEXT")
    assert (own.look(100) + own.look(100), own.view().alerts) == ([], ())
    database.run("UPDATE orders SET price = 9, at = '2027-02-01 00:00:00' WHERE id = 2")
    orders.add(4)
    assert own.learn(100) + own.learn(100) == ["r4"] and own.view().held.rows == 1


def test_all_follows_inserts_updates_and_deletions_of_a_query(orders, database):
    own = orders(
        what="query = \"SELECT name, id, price FROM orders WHERE name <> ':x' AND name LIKE 'r%';\"", train_on="all"
    )
    orders.add(1, 2, 3)
    assert sorted(own.learn(100)) == ["r1", "r2", "r3"]
    assert float(parquet.read_table(io.BytesIO(*own.given.values()))["price"][0].as_py()) == 1.5
    own.restart()
    assert own.look(100) == []
    database.run("UPDATE orders SET name = 'rx' WHERE id = 1")
    assert sorted(own.learn(100)) == ["r2", "r3", "rx"]
    database.run("DELETE FROM orders WHERE id = 2")
    assert sorted(own.learn(100)) == ["r3", "rx"]
    database.run("DELETE FROM orders")
    assert own.look(100) == [] and "has 0 rows" in own.view().alerts[0]


def test_every_leg_and_rank_gets_the_rows_that_the_first_got(orders, tmp_path):
    own = orders(train_on="all")
    orders.add(1)
    update = own.pin().update
    for number in (2, 3):
        (path,) = own.fetch(update, tmp_path / str(number), is_shared=True)["data"].paths
        assert parquet.read_table(path).num_rows == 1
        orders.add(number)


def test_a_window(orders):
    own = orders('time = "at"', train_on="30d")
    for days in (50, 20, 1):
        orders.add(days, at=f"{datetime.now(UTC) - timedelta(days):%F %T}")
    assert sorted(own.learn()) == sorted(own.run()[1]) == ["r1", "r20"]


def test_a_mistake_is_named_and_the_password_is_nowhere(orders, database, capsys):
    own, wrong = orders(), orders(cursor="number")
    orders.add(1)
    own.learn()
    orders.add(2)
    own.pin(*own.look(100))
    assert wrong.look() == [] and 'no column "number"; the columns are name, id' in wrong.view().alerts[0]
    database.run("DROP TABLE orders")
    own.look(100)
    assert "cannot read orders in" in own.view().alerts[0]
    with own.bus.connection.talking() as redis:
        kept = [redis.dump(key) for key in redis.scan_iter()]
    kept += [file.read_bytes() for file in (own.folder / "models").rglob("*") if file.is_file()]
    assert PASSWORD not in repr([own.view(), wrong.view(), own.pin(), own.config, kept, capsys.readouterr()])


def test_a_relative_sqlite_file_is_the_projects_own_and_is_never_made(project, tmp_path):
    sa = pytest.importorskip("sqlalchemy")
    own = project(data='{ sql = "sqlite:///shop.db", table = "t", cursor = "id" }')
    assert own.look() == [] and "there is no file" in own.view().alerts[0]
    with sa.create_engine(f"sqlite:///{tmp_path}/made.db", poolclass=sa.NullPool).begin() as connection:
        connection.exec_driver_sql("CREATE TABLE t AS SELECT 7 AS id")
    shutil.move(tmp_path / "made.db", own.folder / "shop.db")
    assert own.learn() == ["7"]


def test_a_failed_update_on_a_whole_table_is_asked_for_again(orders):
    own = orders(train_on="all")
    orders.add(1)
    own.settle(own.look(), "failed")
    assert own.look(0) == [] and own.view().failed
    assert own.learn(100) == ["r1"] and own.look(100) == []


def test_a_row_that_was_away_when_its_update_fetched_it_is_not_taken_as_learnt(orders, database):
    own = orders()
    orders.add(1, 2)
    (request,) = own.look()
    database.run("DELETE FROM orders WHERE id = 1")
    assert own.run(request)[1] == ["r2"] and own.look(100) == []
    orders.add(1)
    assert own.learn(100) == [] and own.view().held.rows == 1
