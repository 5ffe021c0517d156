"""Evenly spaced, upright frames of a video file, found by seeking."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from diptych.errors import require_extra

VIDEO_SUFFIXES = tuple(".mp4 .m4v .mov .avi .mkv .webm .mpg .mpeg .wmv .flv .ogv .3gp .mts .m2ts".split())
USUAL_FRAMES = 8
MOST_FRAMES = 256
_MAX_PIXELS = 70_000_000  # of a frame; 8K has 33 million
# FFmpeg also reads playlists, which name other files and web addresses.
_CONTAINERS = "mov,avi,matroska,mpeg,mpegts,asf,flv,ogg"
_SECONDS_WORTH_A_SEEK = 2.0
_SECONDS_THAT_MAY_LACK = 1.0  # Headers are often a little off.
_TURNS = {90: Image.Transpose.ROTATE_90, 180: Image.Transpose.ROTATE_180, 270: Image.Transpose.ROTATE_270}


def decode_frames(path: Path, count: int) -> Iterator[Image.Image]:
    """What is shown in the middle of each of `count` equal stretches. A ValueError gives the reason if it fails."""
    av = require_extra("av", "video")
    with path.open("rb") as file:
        try:
            with av.open(file, container_options={"format_whitelist": _CONTAINERS}, metadata_errors="ignore") as video:
                stream = _main_stream(video, av)
                start, length = _span(video, stream)
                player = _Player(video, stream, start)
                for number in range(count):
                    yield _upright(player.shown_at(start + length * (number + 0.5) / count), stream)
        except av.FFmpegError as error:
            raise ValueError(f"not a video that can be decoded ({error.strerror})") from error


def _main_stream(video: Any, av: Any) -> Any:
    streams = [stream for stream in video.streams.video if not stream.disposition & av.stream.Disposition.attached_pic]
    if not streams or streams[0].codec_context is None:
        raise ValueError("it has no video track" if not streams else "its codec is unknown")
    if streams[0].width * streams[0].height > _MAX_PIXELS:
        raise ValueError(f"its frames are over the limit of {_MAX_PIXELS:,} pixels")
    return streams[0]


def _span(video: Any, stream: Any) -> tuple[float, float]:
    """The first frame's time and the length, in seconds."""
    start = float((stream.start_time or 0) * stream.time_base)
    if stream.duration:
        return start, float(stream.duration * stream.time_base)
    if clock := stream.metadata.get("DURATION"):  # where Matroska has its tracks' ends
        return start, sum(float(part) * 60**power for power, part in enumerate(reversed(clock.split(":")))) - start
    # A browser's recording states no length. Its packets are counted without being decoded.
    ends = (packet.pts + (packet.duration or 0) for packet in video.demux(stream) if packet.pts is not None)
    return start, max(0.0, float(max(ends, default=0) * stream.time_base) - start)


class _Player:
    """Goes forward through a stream."""

    def __init__(self, video: Any, stream: Any, start: float) -> None:
        self._video = video
        self._stream = stream
        self._start = start
        self._frames: Iterator[Any] = iter(())
        self._shown: Any = None
        self._next: Any = None
        self._seconds_worth_a_seek = _SECONDS_WORTH_A_SEEK

    def shown_at(self, seconds: float) -> Any:
        if self._shown is None or seconds - self._time(self._shown) > self._seconds_worth_a_seek:
            self._seek(seconds)
            if self._shown is not None:  # Where key frames are rare, a seek would go back to the same one.
                self._seconds_worth_a_seek = max(self._seconds_worth_a_seek, 2 * (seconds - self._time(self._shown)))
        while self._next is not None and self._time(self._next) <= seconds + 1e-6:
            self._shown, self._next = self._next, next(self._frames, None)
        if self._shown is None:
            raise ValueError("it has no frame there; it may have been cut short")
        end = self._time(self._shown) + float((self._shown.duration or 0) * self._stream.time_base)
        if self._next is None and seconds > end + _SECONDS_THAT_MAY_LACK:
            raise ValueError(f"it was cut short after {end - self._start:.1f} seconds")
        return self._shown

    def _seek(self, seconds: float) -> None:
        """A file without an index may land too late, and is then tried from further back."""
        back = 0.0
        while True:
            is_first = seconds - back <= self._start
            place = self._start - 1 if is_first else seconds - back
            self._video.seek(max(0, int(place / self._stream.time_base)), stream=self._stream)
            self._frames = self._video.decode(self._stream)
            self._shown = next(self._frames, None)
            if is_first or (self._shown is not None and self._time(self._shown) <= seconds):
                self._next = next(self._frames, None)
                return
            back = 4 * back or 1.0

    def _time(self, frame: Any) -> float:
        # AVI stores no times of showing, and what FFmpeg guesses for reordered frames is out of order.
        is_unordered = frame.pts is None or (self._video.format.name == "avi" and frame.dts is not None)
        return float(((frame.dts if is_unordered else frame.pts) or 0) * self._stream.time_base)


def _upright(frame: Any, stream: Any) -> Image.Image:
    stretch = min(max(stream.sample_aspect_ratio or 1, 0.25), 4)
    image: Image.Image = frame.to_image(width=max(1, round(frame.width * stretch)), height=frame.height)
    turn = _TURNS.get(round(frame.rotation / 90) * 90 % 360)
    return image if turn is None else image.transpose(turn)
