import gzip
import random
from collections import Counter

import pytest

from learning import table


@pytest.fixture
def calls(monkeypatch):
    """How often each key was downloaded, whole or in part."""
    s3fs, counts = pytest.importorskip("s3fs"), Counter()
    call = s3fs.S3FileSystem._call_s3

    async def counted(self, method, *args, **options):
        counts[options.get("Key")] += method == "get_object"
        return await call(self, method, *args, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", counted)
    return counts


def test_a_second_update_on_all_data_downloads_only_what_has_changed(bucket, project, calls):
    system, url = bucket
    own = project(data=f"{url}/data", train_on="all")
    system.pipe(
        {f"{url}/data/a.csv": table("a").encode(), f"{url}/data/b.csv": table("b").encode(), f"{url}/data/c.png": b"x"}
    )
    own.learn()
    system.pipe(f"{url}/data/b.csv", table("x").encode())
    calls.clear()
    assert own.learn() == own.run()[1] == ["a", "x"]
    assert list(+calls) == ["data/b.csv"]


def test_a_packed_table_is_read_in_a_few_requests(bucket, project, calls):
    system, url = bucket
    rows = random.Random(1).randbytes(11_000_000).hex("\n", 500)
    system.pipe(f"{url}/data/a.csv.gz", gzip.compress(f"name\nx{rows}\n".encode(), 1))
    assert project(data=f"{url}/data").look()[0].samples == 22_000
    assert calls["data/a.csv.gz"] <= 3


def test_an_object_is_followed_to_a_name_under_which_it_has_another_etag(bucket, project):
    system, url = bucket
    own, place = project(data=f"{url}/data"), {"Bucket": url[5:], "Key": "data/a.npy"}
    upload = place | {"UploadId": system.call_s3("create_multipart_upload", **place)["UploadId"]}
    tag = system.call_s3("upload_part", **upload, PartNumber=1, Body=b"numbers")["ETag"]
    system.call_s3("complete_multipart_upload", **upload, MultipartUpload={"Parts": [{"PartNumber": 1, "ETag": tag}]})
    own.learn()
    before = system.info(f"{url}/data/a.npy")["ETag"]
    system.pipe(f"{url}/data/b.npy", b"numbers")
    system.rm(f"{url}/data/a.npy")
    assert system.info(f"{url}/data/b.npy")["ETag"] != before and own.look() == []


@pytest.mark.parametrize("train_on", ["new", "all"])
def test_an_archived_object_is_named_and_stops_nothing_else(bucket, project, train_on):
    system, url = bucket
    own = project(data=f"{url}/data", train_on=train_on)
    system.pipe(f"{url}/data/a.csv", table("a").encode())
    system.call_s3("put_object", Bucket=url[5:], Key="data/cold.png", Body=b"x", StorageClass="GLACIER")
    assert own.learn() == ["a"] and "cold.png: it is archived in Glacier" in own.view().alerts[0]


def test_a_key_may_also_be_the_folder_of_others(bucket, project):
    system, url = bucket
    own = project(data=f"{url}/data", train_on="all")
    system.pipe({f"{url}/data/day1": b"notes", f"{url}/data/day1/p.csv": table("a").encode()})
    assert own.learn() == ["a"] and own.given["day1"] == b"notes"


@pytest.mark.parametrize("train_on", ["new", "all"])
def test_a_delta_table(bucket, moto, project, calls, train_on):
    deltalake, pa = pytest.importorskip("deltalake"), pytest.importorskip("pyarrow")
    options = {"endpoint_url": moto, "allow_http": "true"}
    own = project(data=(url := f"{bucket[1]}/orders"), train_on=train_on)
    for name in "ab":
        deltalake.write_deltalake(
            url, pa.table({"name": [name], "day": [name]}), mode="append", partition_by=["day"], storage_options=options
        )
        calls.clear()
        rows = own.learn(11)
    assert rows == (["b"] if train_on == "new" else ["a", "b"])
    assert not [key for key in +calls if "day=a" in key]
