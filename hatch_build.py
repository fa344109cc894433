"""Puts csrc/ and patches/ in the wheel without following hf_exq's symlinks, which Git for Windows makes text files."""

from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class LinkedFolders(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version != "editable":  # which finds them in the clone
            build_data["force_include"] |= {name: f"hf_exq/{name}" for name in ("csrc", "patches")}
