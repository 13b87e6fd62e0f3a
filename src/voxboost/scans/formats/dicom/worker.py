"""A program that decodes DICOM frames for `decoding`. It imports nothing of voxboost's, so it starts quickly.

It takes pickles of a path and a frame's number, in order from 0. It answers each with the frame, with None if the file
has no more, or with the text of an error.
"""

import os
import pickle
import sys

import pydicom
from pydicom import pixels


def serve() -> None:
    with os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(2, 1)  # so that nothing a decoder prints gets among the answers
        answers.write(b"\nready\n")
        answers.flush()
        while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
            path, number = pickle.load(sys.stdin.buffer)
            try:
                if number == 0:
                    frames = pixels.iter_pixels(pydicom.dcmread(path, force=True))
                answer: object = next(frames, None)
            except Exception as error:
                answer = str(error) or type(error).__name__
            pickle.dump(answer, answers)
            answers.flush()


if __name__ == "__main__":
    serve()
