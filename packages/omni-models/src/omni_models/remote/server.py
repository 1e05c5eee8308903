"""A chat server's address and key."""

import os
import re
from urllib.parse import urlsplit

from omni_core.errors import ConfigError

KEY_VARIABLE = "OMNI_THINKER_API_KEY"


class ChatServer:
    """The key comes from the environment of each process, so that no setting, message or log holds it."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            is_valid = bool(parts.hostname) and parts.port != 0
        except ValueError:
            is_valid = False
        # The errors leave the URL out, since it may hold a key.
        if not is_valid:
            raise ConfigError("The thinker's URL is not valid. Write it like http://127.0.0.1:8001/v1.")
        if parts.username or parts.password or parts.query or parts.fragment:
            raise ConfigError(
                "The thinker's URL may have no user, password, query or fragment. "
                f"Put its key in {KEY_VARIABLE}, and its model's name in --remote-model."
            )
        path = parts.path.rstrip("/").removesuffix("/chat/completions") if parts.path.strip("/") else "/v1"
        self.base_url = parts._replace(path=path).geturl()
        self.may_speak = False
        """Set once it has shown itself to be a server that also speaks, unless it is told not to."""
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise ConfigError(f"{KEY_VARIABLE} holds a character that no key has. Copy the key again.")

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._key}"} if self._key else {}

    def without_key(self, text: str) -> str:
        """Also without the word that a server makes of the key by masking or escaping some of it."""
        if not self._key:
            return text
        return re.sub(rf"{re.escape(self._key)}|{re.escape(self._key[:8])}\S*", "***", text)
