"""Where a lake is, and how deltalake and Arrow each reach it."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from pyarrow import fs

from afterrun.store.database import StorageFault

_S3 = "s3://"
_TRIES = 3


class Place:
    def __init__(self, url: str) -> None:
        """`url` is of a bucket and a prefix, or the absolute path of a folder."""
        self.url = url
        self.is_folder = not url.startswith(_S3)
        self._endpoint = os.environ.get("AWS_ENDPOINT_URL")
        self._region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")

    @property
    def options(self) -> dict[str, str]:
        """An exporter is better told soon to try again than kept waiting."""
        if self.is_folder:
            return {}
        options = {"max_retries": str(_TRIES), "retry_timeout": "20s"}
        if (self._endpoint or "").startswith("http://"):
            options["allow_http"] = "true"
        return options

    def files_of(self, table: str) -> fs.FileSystem:
        """Arrow's own. Through deltalake's, a query that stops early can hang the process."""
        return fs.SubTreeFileSystem(f"{self.url.removeprefix(_S3)}/{table}", self._filesystem)

    @contextmanager
    def reached(self) -> Iterator[None]:
        """deltalake raises plain Exceptions too."""
        try:
            yield
        except StorageFault:
            raise
        except Exception as error:
            raise self.fault(error) from error

    def fault(self, error: Exception) -> StorageFault:
        cause = " ".join(re.sub(r"\x1b\[\d*m|↳", "", str(error)).split())[:400].rstrip(".")
        advice = (
            "Check the folder, its permissions and the disk"
            if self.is_folder
            else "Check that the bucket exists, and the AWS_ variables"
        )
        return StorageFault(f"cannot use the lake at {self.url}: {cause}. {advice}.")

    @cached_property
    def _filesystem(self) -> fs.FileSystem:
        if self.is_folder:
            return fs.LocalFileSystem()
        return fs.S3FileSystem(
            endpoint_override=self._endpoint,
            region=self._region,
            request_timeout=30,
            retry_strategy=fs.AwsStandardS3RetryStrategy(_TRIES),
            allow_delayed_open=True,  # a small file takes one request, not three
        )
