"""Draw the demo's data: python data/shapes.py --out data/shapes"""

import argparse
from pathlib import Path

from pj.demo.shapes import FILES, Variant, write_shapes
from pj.runtime.errors import UserError, exit_on_user_error, first_line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("data/shapes"), help="a new or empty folder")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--hard", action="store_true", help="ask for counts and positions as well as colours")
    parser.add_argument("--shortcut", action="store_true", help="plant a word that gives r_c away")
    parser.add_argument("--twins", action="store_true", help="repeat each triplet with a picture that makes r_p right")
    arguments = parser.parse_args()
    with exit_on_user_error():
        try:
            if arguments.out.exists() and any(arguments.out.iterdir()):
                raise UserError(f"{arguments.out} is not empty: remove it, or give another --out")
            write_shapes(arguments.out, arguments.seed, Variant(arguments.hard, arguments.shortcut, arguments.twins))
        except OSError as error:
            raise UserError(f"{arguments.out} can't be written: {first_line(error)}") from None
    for name, (_, rows) in FILES.items():
        print(f"{arguments.out / name}.jsonl: {rows} rows")


if __name__ == "__main__":
    main()
