"""`add` under torchrun."""

import json
import shutil
from pathlib import Path

from test_ranks import meeting_place, torchrun

import nslabels
from helpers import make_folder, rows, write

SCRIPT = """
import json, os
import nslabels
from nslabels.sources import contents, ranks

ranks._FILES_A_RANK = 3
seen, examine = [], contents.examine
contents.examine = lambda data: seen.append(data) or examine(data)
added = nslabels.add("pool").added
try:
    nslabels.add("nothing")
except nslabels.NslabelsError as error:
    with open(f"rank{os.environ['RANK']}.json", "w") as file:
        json.dump([added, len(seen), str(error)[:16]], file)
"""


def test_each_rank_reads_its_share_and_gets_the_result_or_the_error():
    make_folder("pool", {"red": 11})
    write("pool/red/bad.png", b"no image")
    Path("script.py").write_text(SCRIPT)
    job = torchrun("--nproc-per-node", 2, *meeting_place(), "script.py")
    told = job.communicate(timeout=300)[1]
    assert job.returncode == 0, told
    # Rank 0 tries the file that failed on the other again.
    results = [json.loads(Path(f"rank{rank}.json").read_text()) for rank in (0, 1)]
    assert results == [[11, 7, "There is no file"], [11, 6, "There is no file"]]
    shared = rows("FROM images ORDER BY id"), rows("FROM failures")
    shutil.rmtree("nslabels.db")
    nslabels.add("pool")
    assert shared == (rows("FROM images ORDER BY id"), rows("FROM failures"))
