import time
from concurrent.futures import ThreadPoolExecutor

from engine.models.names import HubName
from engine.models.repo_folder import RepoFolder


def test_racing_conversions_run_once_and_nobody_sees_half_a_file(cache):
    seen_while_writing = []

    def folder():
        return RepoFolder(HubName("acme/tiny"), cache)

    def write_slowly(target):
        target.write_text("half")
        time.sleep(0.2)
        seen_while_writing.append(folder().find())
        target.write_text("whole")

    with ThreadPoolExecutor() as pool:
        texts = pool.map(lambda _: folder().convert_once(write_slowly).read_text(), range(3))
    assert list(texts) == ["whole"] * 3
    assert seen_while_writing == [None]
