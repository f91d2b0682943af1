"""The certificate authorities that forge trusts: the system's, and those that the environment names."""

import os
import ssl
import sys

from forge.core.errors import CallError, ErrorCode

BUNDLE_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
HOW_TO_TRUST = (
    "If your company has its own certificate authority, add it to the system's store, "
    "or set SSL_CERT_FILE to its PEM file"
)


def tls_context() -> ssl.SSLContext:
    context = _system_context()
    context.set_alpn_protocols(["http/1.1"])
    for name in (*BUNDLE_VARIABLES, "SSL_CERT_DIR"):
        if given := os.environ.get(name):
            path = os.path.expanduser(given)
            try:
                if name == "SSL_CERT_DIR" or os.path.isdir(path):
                    context.load_verify_locations(capath=path)
                else:
                    context.load_verify_locations(cafile=path)
            except OSError as error:
                message = f"{name} names {given}, which cannot be read as PEM certificates ({error.strerror})"
                raise CallError(ErrorCode.TRANSPORT, message, unreachable=True) from None
    return context


def _system_context() -> ssl.SSLContext:
    # Where OpenSSL's own file is the system's store, truststore would read it again for each connection.
    if sys.platform == "linux" and ssl.get_default_verify_paths().cafile:
        return ssl.create_default_context()
    import truststore

    return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
