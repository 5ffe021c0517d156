"""Small videos whose frames tell their own number."""

import av
import numpy as np


def write_video(path, frames, rate=10, codec="mpeg4", rotation=0, options=None, **settings):
    """`frames` are RGB arrays, or a count of grey ones that brighten."""
    if isinstance(frames, int):
        frames = [np.full((32, 48, 3), 20 + 200 * number // frames, np.uint8) for number in range(frames)]
    with av.open(str(path), "w", options=options or {}) as video:
        stream = video.add_stream(codec, rate=rate)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt, stream.bit_rate = "yuv420p", 2_000_000
        for name, value in settings.items():
            setattr(stream.codec_context, name, value)
        for frame in frames:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(frame), format="rgb24")))
        video.mux(stream.encode())
    if rotation:
        _turn(path, rotation)
    return path


def numbers_of(images, count):
    return [round((np.asarray(image).mean() - 19.5) * count / 200) for image in images]


def _turn(path, clockwise):
    """As a phone does it: by the matrix in the track's header."""
    cosine, sine = {90: (0, 1), 180: (-1, 0), 270: (0, -1)}[clockwise]
    matrix = np.array([cosine << 16, sine << 16, 0, -sine << 16, cosine << 16, 0, 0, 0, 1 << 30], ">i4").tobytes()
    content = path.read_bytes()
    start = content.index(b"tkhd") + 44
    path.write_bytes(content[:start] + matrix + content[start + len(matrix) :])
