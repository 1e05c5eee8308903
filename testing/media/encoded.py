"""Audio files as Omni's own encoders write them."""

from omni_entrypoints.audio.convert import Conversion, Converter


def encoded(name, samples, rate=24000):
    data, head = Converter(Conversion(name, rate, rate, 1)).convert(samples, last=True)
    return head + data[len(head) :]
