"""Credentials, a region and an endpoint from AWS's profiles and roles, by way of botocore."""

import dataclasses
import os
from typing import Any

import botocore.credentials
import botocore.session

from ._remote import Remote

_temporary: dict[str, Any] = {}
"""Credentials that cost a request and renew themselves, by the settings that they came from."""
os.register_at_fork(after_in_child=_temporary.clear)


def _refuse_metadata() -> None:
    raise PermissionError(
        "the AWS profile's credential_source is a metadata service; "
        'to ask it, give remote=tonnage.Remote(credentials="instance")'
    )


def _session(asks_metadata: bool) -> Any:
    session = botocore.session.Session()
    if not asks_metadata:
        session.set_config_variable("defaults_mode", "legacy")  # "auto" asks for the region.
        chain = session.get_component("credential_provider")
        for name in "iam-role", "container-role":
            chain.get_provider(name).load = _refuse_metadata  # A credential_source shares it.
            chain.remove(name)
    return session


class _Chain:
    """The credentials of one call. It is asked again only if the server has refused them."""

    def __init__(self, asks_metadata: bool) -> None:
        self._asks_metadata = asks_metadata
        self._was_asked = False

    def __call__(self) -> Any:
        session = _session(self._asks_metadata)
        variables = sorted(each for each in os.environ.items() if each[0].startswith("AWS_"))
        settings = repr((self._asks_metadata, variables, session.full_config))
        known = None if self._was_asked else _temporary.get(settings)
        self._was_asked = True
        found = known or session.get_credentials()
        if isinstance(found, botocore.credentials.RefreshableCredentials):
            _temporary[settings] = found
        return found


def completed(remote: Remote) -> Remote:
    """The profile gives only what neither `remote` nor a variable, which the core reads, does."""
    session = botocore.session.Session()
    profile = session.get_scoped_config()
    services = session.full_config.get("services", {}).get(profile.get("services"), {})
    endpoint = services.get("s3", {}).get("endpoint_url") or profile.get("endpoint_url")
    has_endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if has_endpoint or session.get_config_variable("ignore_configured_endpoint_urls"):
        endpoint = None
    has_region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    return dataclasses.replace(
        remote,
        endpoint=remote.endpoint or endpoint,
        region=remote.region or (None if has_region else profile.get("region")),
        credentials=_Chain(remote.credentials == "instance"),
    )
