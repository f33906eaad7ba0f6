"""`tinygpt train` with no option but the data: its time, its score, the time spent saving, and a sample.

python benchmarks/default_run.py CORPUS_DIRECTORY PROMPT RUN_DIRECTORY
"""

import sys
import tempfile

from common import TINYGPT_COMMAND, evaluate_model, report_result, run_timed, split_corpus

# Runs the CLI, then prints the total seconds spent saving.
TIMED_CLI_SOURCE = """
import atexit, contextlib, time
from tinygpt.cli import main
from tinygpt.storage.run_directory import RunDirectory

durations = []
real_stage_files = RunDirectory.stage_files

@contextlib.contextmanager
def stage_files(*arguments, **options):
    start_time = time.perf_counter()
    with real_stage_files(*arguments, **options) as staging_directory:
        yield staging_directory
    durations.append(time.perf_counter() - start_time)

RunDirectory.stage_files = stage_files
atexit.register(lambda: print(sum(durations)))
main()
"""

if __name__ == "__main__":
    corpus, prompt, run_directory = sys.argv[1:]
    with tempfile.TemporaryDirectory() as directory:
        train_file, test_file = split_corpus(corpus, directory)
        result = run_timed(sys.executable, "-c", TIMED_CLI_SOURCE, "train", train_file, "--out", run_directory)
        summary, saving_seconds = result.stdout.splitlines()
        bits_per_byte = evaluate_model(run_directory, test_file)["bits_per_byte"]
        print(f"{summary}\n{bits_per_byte:.3f} bpb on the last 10%, {result.peak_gb:.2f} GB")
    report_result("deviation from 300 seconds", abs(result.seconds - 300), at_most=30)
    report_result("percent spent saving", 100 * float(saving_seconds) / result.seconds, at_most=2)
    print(run_timed(*TINYGPT_COMMAND, "generate", run_directory, prompt, "--seed", 0, "--max-new-tokens", 60).stdout)
