"""The files of one checkpoint, in a folder or on the Hugging Face Hub."""

import json
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from ..quantization._sources import Named

_READABLE = {"F16", "BF16", "F32", "F64", "F8_E4M3", "U8", "I8", "I16", "I32", "U32", "I64"}


class Settings:
    """A JSON object, whose errors name its file."""

    def __init__(self, values: Any, origin: str) -> None:
        if not isinstance(values, dict):
            raise ValueError(f"{origin} must be a JSON object, but is {values!r}")
        self.values, self.origin = values, origin

    def get(self, spellings: str, default: Any) -> Any:
        """The value of the first of the keys in `spellings` that is there, of `default`'s type."""
        keys = [key for key in spellings.split() if key in self.values]
        if not keys:
            return default
        key = min(keys, key=lambda key: self.values[key] is None)  # a null hides no other spelling
        value, kind = self.values[key], type(default)
        if value is None and kind in (bool, str, dict):  # which null leaves false or empty
            return kind()
        if type(value) is not kind and (type(value), kind) not in ((int, float), (int, bool)):
            raise self.error(f"{key} must be of type {kind.__name__}, but is {value!r}")
        return kind(value)

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.origin}: {problem}")


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = os.fspath(path)
        self._is_local = os.path.isdir(self.name)
        is_model_name = isinstance(path, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", path)
        if not (self._is_local or is_model_name) or os.path.isfile(self.name):
            raise FileNotFoundError(f"{self.name} is neither a folder nor a name like owner/model")

    def find(self, file: str) -> Path | None:
        if self._is_local:
            path = Path(self.name, file)
            return path if path.is_file() else None
        try:
            import huggingface_hub
        except ImportError:
            raise ImportError(
                f"{self.name} is not a folder, and to download a model of that name needs "
                "huggingface_hub: pip install huggingface_hub"
            ) from None
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, file))
        except huggingface_hub.errors.EntryNotFoundError:
            return None

    def path(self, file: str) -> Path:
        if path := self.find(file):
            return path
        where = "" if self._is_local else ", or the Hub cannot be reached"
        raise FileNotFoundError(f"{self.name} has no {file}{where}")

    def settings(self, file: str) -> Settings:
        path = self.path(file)
        try:
            values = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None
        return Settings(values, str(path))


class Tensors:
    """Reads tensors on demand, and so opens and downloads only the shards that hold them."""

    def __init__(self, folder: Folder, base_name: str) -> None:
        self.folder = folder
        self.used: set[str] = set()
        self._shards: dict[str, Any] = {}
        single, index = f"{base_name}.safetensors", f"{base_name}.safetensors.index.json"
        if folder.find(single) or not folder.find(index):
            self._file_of = dict.fromkeys(self._shard(single)[1].keys(), single)
        else:
            listing = folder.settings(index)
            self._file_of = listing.get("weight_map", {})
            if {type(file) for file in self._file_of.values()} != {str}:
                raise listing.error("weight_map must give the name of a file for each tensor")

    @property
    def names(self) -> Collection[str]:
        return self._file_of.keys()

    def first_of(self, *names: str) -> str:
        for name in names:
            if name in self._file_of:
                return name
        raise ValueError(f"{self.folder.name} has no tensor {' or '.join(names)}")

    def shape(self, name: str) -> list[int]:
        return list(self._entry(name).get_shape())

    def read(self, name: str, expert: int | None = None) -> Named:
        """The whole tensor, or one entry of its first dimension."""
        dtype = self._entry(name).get_dtype()
        if dtype not in _READABLE:
            raise ValueError(f"{name} is of dtype {dtype}, which is not supported")
        if dtype == "F8_E4M3":  # safetensors looks this one up in NumPy, which has no float8
            vars(np).setdefault("float8_e4m3fn", ml_dtypes.float8_e4m3fn)
        self.used.add(name)
        path, shard = self._shard(self._file_of[name])
        if expert is None:
            return Named(name, shard.get_tensor(name))
        # For a slice, pread would read the whole tensor. A map that stayed open would hold on to
        # every page that it has served.
        with safe_open(path, "numpy", backend="mmap") as mapped:
            return Named(f"{name}[{expert}]", mapped.get_slice(name)[expert : expert + 1][0])

    def _entry(self, name: str) -> Any:
        path, shard = self._shard(self._file_of[self.first_of(name)])
        try:
            return shard.get_slice(name)
        except SafetensorError:
            raise ValueError(f"{path} lacks {name}, though the index puts it there") from None

    def _shard(self, file: str) -> Any:
        if file not in self._shards:
            path = self.folder.path(file)
            try:
                self._shards[file] = path, safe_open(path, "numpy", backend="pread")
            except (SafetensorError, OSError) as error:
                raise ValueError(f"{path} is truncated or damaged: {error}") from None
        return self._shards[file]
