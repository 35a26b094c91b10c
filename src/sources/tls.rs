//! Builds the TLS settings of the sources that use rustls directly, from a source's certificate files.

use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use rustls_platform_verifier::BuilderVerifierExt;

use super::{SourceError, TlsConfig};

/// Builds a client's TLS configuration. The system's root certificates take time and memory to
/// load, so that happens only if TLS is `used`.
pub fn client_tls(files: &TlsConfig, used: bool) -> Result<Arc<ClientConfig>, SourceError> {
    let wrong = |error: rustls::Error| SourceError::Config(format!("TLS: {error}"));
    let unreadable = |path: &Path, error| SourceError::Config(format!("cannot read {}: {error}", path.display()));
    let certificates = |path: &Path| {
        let all = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        match all.map_err(|error| unreadable(path, error))? {
            none if none.is_empty() => Err(SourceError::Config(format!("{} holds no certificate", path.display()))),
            all => Ok(all),
        }
    };
    crate::net::install_tls();
    let provider =
        CryptoProvider::get_default().cloned().ok_or_else(|| wrong(rustls::Error::General("no provider".into())))?;
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions().map_err(wrong)?;
    let builder = if used && files.ca.is_none() {
        builder.with_platform_verifier().map_err(wrong)?
    } else {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(files.ca.as_deref().map(certificates).transpose()?.unwrap_or_default());
        builder.with_root_certificates(roots)
    };
    Ok(Arc::new(match (&files.cert, &files.key) {
        (None, None) => builder.with_no_client_auth(),
        (Some(cert), Some(key)) => {
            let key = PrivateKeyDer::from_pem_file(key).map_err(|error| unreadable(key, error))?;
            builder.with_client_auth_cert(certificates(cert)?, key).map_err(wrong)?
        }
        _ => return Err(SourceError::Config("tls.cert and tls.key must be given together".into())),
    }))
}

/// Makes a configuration accept any server's certificate. The connection is then encrypted, but the server is not
/// identified. That is what PostgreSQL's `sslmode=prefer` and `sslmode=require` mean.
pub fn without_verification(mut config: ClientConfig) -> ClientConfig {
    let algorithms = config.crypto_provider().signature_verification_algorithms;
    config.dangerous().set_certificate_verifier(Arc::new(AnyCertificate(algorithms)));
    config
}

/// Accepts every certificate, and still checks that the server holds its key.
#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _certificate: &CertificateDer<'_>,
        _intermediates: &[CertificateDer<'_>],
        _server_name: &ServerName<'_>,
        _ocsp_response: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
