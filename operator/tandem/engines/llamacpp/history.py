"""What took the place of the flags and variables that llama.cpp has dropped."""

from typing import Final

from tandem.engines.history import History

HISTORY: Final = History(
    title="llama.cpp",
    package="tandem.engines.llamacpp",
    replacements={
        **dict.fromkeys(
            ("--draft", "--draft-n", "--draft-max", "LLAMA_ARG_DRAFT_MAX"), "use --spec-draft-n-max"
        ),
        **dict.fromkeys(("--draft-min", "--draft-n-min", "LLAMA_ARG_DRAFT_MIN"), "use --spec-draft-n-min"),
        "--spec-ngram-size-n": "use the method's own flag, such as --spec-ngram-simple-size-n",
        "--spec-ngram-size-m": "use the method's own flag, such as --spec-ngram-simple-size-m",
        "--spec-ngram-min-hits": "use the method's own flag, such as --spec-ngram-simple-min-hits",
        "--log-format": "remove it",
    },
)
