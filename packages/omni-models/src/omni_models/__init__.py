"""The model families. The core finds them through the `omni.pipelines` entry point."""

__all__: list[str] = []
