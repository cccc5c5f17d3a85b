//! Mutual TLS 1.3 with raw public keys (RFC 7250).
//!
//! TLS shows that a peer holds the key that names it, and nothing more: any ed25519 key is
//! accepted here. Membership is proved afterwards, inside the session.

use std::sync::Arc;

use aws_lc_rs::signature::Ed25519KeyPair;
use covey_proto::NodeId;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, ServerConfig,
    SignatureScheme,
    client::{
        AlwaysResolvesClientRawPublicKeys, Resumption,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{
        CryptoProvider, WebPkiSupportedAlgorithms,
        aws_lc_rs::{cipher_suite, default_provider, sign::any_eddsa_type},
        verify_tls13_signature_with_raw_key,
    },
    pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime},
    server::{
        AlwaysResolvesServerRawPublicKeys,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
    sign::CertifiedKey,
    version::TLS13,
};

use super::Identity;

/// The ALPN is the same for every protocol version, so that two versions get far enough to name
/// each other.
const ALPN: &[u8] = b"covey";

/// An ed25519 SubjectPublicKeyInfo is these bytes and then the key (RFC 8410).
const KEY_INFO_PREFIX: [u8; 12] =
    [0x30, 0x2a, 0x30, 0x05, 0x06, 0x03, 0x2b, 0x65, 0x70, 0x03, 0x21, 0x00];

/// The TLS settings for dialling and for listening as `identity`. Neither logs keys or resumes
/// sessions.
pub(crate) fn configs(identity: &Identity) -> Result<(ClientConfig, ServerConfig), Error> {
    let provider = Arc::new(CryptoProvider {
        // AES-GCM comes first because PCs have instructions for it.
        cipher_suites: vec![
            cipher_suite::TLS13_AES_128_GCM_SHA256,
            cipher_suite::TLS13_CHACHA20_POLY1305_SHA256,
        ],
        ..default_provider()
    });
    let verifier = Arc::new(AnyKeyVerifier(provider.signature_verification_algorithms));
    let key = Arc::new(certified_key(identity)?);

    let mut client = ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(verifier.clone())
        .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(key.clone())));
    client.alpn_protocols = vec![ALPN.to_vec()];
    client.resumption = Resumption::disabled();
    client.enable_sni = false;

    let mut server = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&TLS13])?
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(key)));
    server.alpn_protocols = vec![ALPN.to_vec()];
    server.send_tls13_tickets = 0;
    Ok((client, server))
}

/// The node at the far end of an established connection.
pub(crate) fn peer_of(connection: &quinn::Connection) -> Option<NodeId> {
    let keys = connection.peer_identity()?.downcast::<Vec<CertificateDer>>().ok()?;
    node_id(keys.first()?).ok()
}

fn certified_key(identity: &Identity) -> Result<CertifiedKey, Error> {
    let document = Ed25519KeyPair::from_seed_unchecked(identity.seed().as_ref())
        .ok()
        .and_then(|pair| pair.to_pkcs8v1().ok())
        .ok_or_else(|| Error::General("the node's key cannot be encoded".into()))?;
    let signer = any_eddsa_type(&PrivatePkcs8KeyDer::from(document.as_ref()))?;
    let key_info = [&KEY_INFO_PREFIX[..], &identity.id().key()].concat();
    Ok(CertifiedKey::new(vec![key_info.into()], signer))
}

fn node_id(key_info: &[u8]) -> Result<NodeId, Error> {
    let key = key_info.strip_prefix(&KEY_INFO_PREFIX).and_then(|key| key.try_into().ok());
    key.map(NodeId::from_key).ok_or(CertificateError::BadEncoding.into())
}

/// Accepts any peer that holds the ed25519 key which it presents.
#[derive(Debug)]
struct AnyKeyVerifier(WebPkiSupportedAlgorithms);

/// The methods that rustls's two verifier traits have in common.
macro_rules! signature_checks {
    () => {
        fn verify_tls12_signature(
            &self,
            _message: &[u8],
            _key: &CertificateDer<'_>,
            _signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(rustls::PeerIncompatible::Tls13RequiredForQuic.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            key: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature_with_raw_key(message, &key.as_ref().into(), signature, &self.0)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for AnyKeyVerifier {
    fn verify_server_cert(
        &self,
        key: &CertificateDer<'_>,
        _intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp_response: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        node_id(key).map(|_| ServerCertVerified::assertion())
    }

    signature_checks!();
}

impl ClientCertVerifier for AnyKeyVerifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        key: &CertificateDer<'_>,
        _intermediates: &[CertificateDer<'_>],
        _now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        node_id(key).map(|_| ClientCertVerified::assertion())
    }

    signature_checks!();
}
