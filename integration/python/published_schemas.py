"""Print, as one JSON object, the schemas that pydantic writes and that MCP servers publish.

Usage: published_schemas.py

Each server runs in a network namespace of its own, which needs root, and is only asked for its tools.
"""

import datetime as dt
import enum
import ipaddress
import json
import re
import subprocess
import sys
import tempfile
from collections import deque
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID

import pydantic
from pydantic import BaseModel, Field

Schema = dict[str, Any]

# Each server's name, and the Python that starts it.
SERVERS = {
    "git": "from mcp_server_git import main; main()",
    "time": "from mcp_server_time import main; main()",
    "fetch": "from mcp_server_fetch import main; main()",
    "excel": "import sys; from excel_mcp.cli import main; sys.argv[1:] = ['stdio']; main()",
}


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 10


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    born: dt.date | None = None


class Tree(BaseModel):
    name: str
    children: list["Tree"] = Field(default=[], max_length=2)


class Point(NamedTuple):
    x: float
    y: float


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
Code = Annotated[str, Field(pattern=r"^[A-Z]{2}\d$")]

TYPES: dict[str, Any] = {
    "set": set[str],
    "frozenset of an enum": frozenset[Colour],
    "deque": deque[int],
    "path": Path,
    "file path": pydantic.FilePath,
    "decimal": Decimal,
    "money": Annotated[Decimal, Field(max_digits=6, decimal_places=2, gt=0)],
    "fraction": Fraction,
    "complex": complex,
    "date": dt.date,
    "optional datetime": dt.datetime | None,
    "time": dt.time,
    "timedelta": dt.timedelta,
    "uuid": UUID,
    "uuid4": pydantic.UUID4,
    "url": pydantic.HttpUrl,
    "ipv4": ipaddress.IPv4Address,
    "ipv6": ipaddress.IPv6Address,
    "any network": pydantic.IPvAnyNetwork,
    "bytes": bytes,
    "base64": pydantic.Base64Str,
    "secret": pydantic.SecretStr,
    "byte size": pydantic.ByteSize,
    "regex": re.Pattern[str],
    "embedded json": pydantic.Json[list[int]],
    "json value": pydantic.JsonValue,
    "any": Any,
    "enum": Colour,
    "optional int enum": Level | None,
    "mixed literal": Literal["auto", 1] | None,
    "pattern": Code,
    "password": Annotated[str, Field(pattern=re.compile(r"^(?=.*\d)(?!.*\s).{4,8}$"))],
    "bounded float": Annotated[float, Field(gt=0, lt=1)],
    "multiple": Annotated[int, Field(multiple_of=5)],
    "tuple": tuple[int, str],
    "named tuple": Point,
    "dict": dict[str, float],
    "dict of any": dict[str, Any],
    "dict by enum": dict[Colour, int],
    "dict by uuid": dict[UUID, str],
    "dict by pattern": dict[Code, bool],
    "bounded dict": Annotated[dict[str, int], Field(min_length=1, max_length=3)],
    "string or list": str | list[str],
    "union of models": Cat | Dog,
    "discriminated union": list[Pet],
    "recursion": Tree,
}


def pydantic_schemas() -> dict[str, Schema]:
    models = {name: pydantic.create_model("M", value=(ty, ...)) for name, ty in TYPES.items()}
    schemas = {name: model.model_json_schema() for name, model in models.items()}
    schemas["recursive root"] = Tree.model_json_schema()
    schemas["union at the root"] = pydantic.TypeAdapter(Pet).json_schema()
    schemas["dict at the root"] = pydantic.TypeAdapter(dict[str, str]).json_schema()
    return schemas


def server_schemas(start: str) -> dict[str, Schema]:
    command = ["unshare", "--net", "timeout", "120", sys.executable, "-c", start]
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=folder) as server,
    ):
        assert server.stdin and server.stdout
        client = {"name": "covey", "version": "1"}
        hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}
        messages: list[Schema] = [
            {"id": 1, "method": "initialize", "params": hello},
            {"method": "notifications/initialized"},
            {"id": 2, "method": "tools/list"},
        ]
        for message in messages:
            print(json.dumps({"jsonrpc": "2.0"} | message), file=server.stdin, flush=True)
            if "id" in message:
                reply = json.loads(server.stdout.readline())
    return {tool["name"]: tool["inputSchema"] for tool in reply["result"]["tools"]}


def main() -> None:
    schemas = {f"pydantic: {name}": schema for name, schema in pydantic_schemas().items()}
    for server, start in SERVERS.items():
        schemas |= {f"MCP: {server} {name}": tool for name, tool in server_schemas(start).items()}
    json.dump(schemas, sys.stdout)


if __name__ == "__main__":
    main()
