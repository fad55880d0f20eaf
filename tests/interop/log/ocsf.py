"""Validates each event on standard input against the OCSF schema that it names, and prints its type."""

import json
import sys
from functools import cache

from jsonschema import Draft202012Validator
from ocsf_json_schema import OcsfJsonSchemaEmbedded, get_ocsf_schema


@cache
def validator(version: str, class_uid: int, profiles: tuple[str, ...]) -> Draft202012Validator:
    schema = OcsfJsonSchemaEmbedded(get_ocsf_schema(version=version))
    return Draft202012Validator(schema.get_class_schema(schema.lookup_class_name_from_uid(class_uid), list(profiles)))


for event in map(json.loads, sys.stdin):
    check = validator(event["metadata"]["version"], event["class_uid"], tuple(event["metadata"]["profiles"]))
    check.validate(event)
    assert not check.is_valid({**event, "activity_id": 77}), "the schema accepts anything"
    print(event["type_uid"], event.get("disposition", event["class_name"]))
