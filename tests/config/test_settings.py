"""The settings of a run, which are listed in three forms."""

import dataclasses

from onward.config.settings import SETTINGS, Settings, StartSettings


def test_the_flags_the_keywords_and_the_fields_name_the_same_settings():
    fields = [field.name for field in dataclasses.fields(Settings)]
    assert list(SETTINGS) == list(StartSettings.__annotations__) == fields
