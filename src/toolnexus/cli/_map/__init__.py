"""`toolnexus map`: a file of rows in, and the same rows with their results out.

The store has every answer that a job has paid for. `--out` is written anew from it by each run.

_input.py      reads the whole input through _lines.py, _csv.py, _xlsx.py or _folder.py, checks it, and keeps it on disk
_places.py     finds the job's store and its name there
_job.py        takes the steps of one run, in order
_model_run.py  asks the store for one model's earlier answers, and then `rt.map` for the rest
_prompts.py    feeds the map, through the brake in _brake.py
_batching.py   makes the model calls go through a provider's batch API
_voting.py     makes one result of a row's samples
_results.py    adds a line of JSON for each result, and knows whose file `--out` is
_table.py      writes the input's rows again, with the results beside them
_scores.py     compares the answers with a column of right ones
"""

from ._command import map_command
from ._places import default_store
from ._results import lines_of_row

__all__ = ["default_store", "lines_of_row", "map_command"]
