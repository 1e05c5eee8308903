"""Sound as the files that people record."""

import io
from types import SimpleNamespace

import av

from testing.harness.serving import tones

KINDS = {
    "wav": ("wav", "pcm_s16le", {}),
    "mp3": ("mp3", "libmp3lame", {}),
    "m4a": ("ipod", "aac", {}),
    "aac": ("adts", "aac", {}),
    "flac": ("flac", "flac", {}),
    "ogg": ("ogg", "libopus", {}),
    "webm": ("webm", "libopus", {}),
    # As browsers' MediaRecorders write: straight through, so the header has no length.
    "live webm": ("webm", "libopus", {"live": "1"}),
    "live mp4": ("mp4", "aac", {"movflags": "empty_moov", "frag_duration": "500000"}),
}


def recording(kind, seconds, rate, channels=1):
    """`tones`, at the nearest rate that the codec has."""
    container, codec, options = KINDS[kind]
    rate = min(av.Codec(codec, "w").audio_rates or [rate], key=lambda known: abs(known - rate))
    file, layout = io.BytesIO(), ["mono", "stereo"][channels - 1]
    with av.open(SimpleNamespace(write=file.write) if options else file, "w", container, options) as output:
        stream = output.add_stream(codec, rate, layout=layout)
        samples = tones(seconds, rate, channels).reshape(1, -1)
        frame = av.AudioFrame.from_ndarray(samples, format="s16", layout=layout)
        frame.sample_rate, frame.pts = rate, 0
        output.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()
