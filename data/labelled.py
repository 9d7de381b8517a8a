"""Build triplets from labelled images, with no generator: each wrong answer is another image's right one.

python data/labelled.py --source photos --question "Which fruit or vegetable is this?" --out data/photos
python data/labelled.py --source answers.csv --out data/mine

The source is a folder of class folders, with or without a train/ and test/ level, or a file of rows with `image`,
`question` and a short `answer`. docs/building.md has the rest.
"""

import argparse
from pathlib import Path

from pj.builders.labelled import build
from pj.runtime.errors import exit_on_user_error
from pj.runtime.settings import HeldOutShare, Natural, flag_of


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,  # the defaults are build's
    )
    add = parser.add_argument
    add("--source", required=True, help="a folder of class folders, or a file of rows")
    add("--question", help="what a class folder's name is the answer to; in a file, for rows that have none")
    add("--out")
    add("--classes", nargs="+", action="extend", metavar="FOLDER", help="use only these class folders")
    add("--images", type=Path, metavar="FOLDER", help="where a file's image paths start (default: beside it)")
    add("--validation_share", type=flag_of(HeldOutShare), help="of the images, if not already split (default: 0.2)")
    add("--seed", type=flag_of(Natural))
    with exit_on_user_error():
        build(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
