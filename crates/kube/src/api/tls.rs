//! TLS that accepts the certificates which kubectl accepts, where rustls on its own is stricter.

use std::{fs, sync::Arc};

use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use kube::{Config, client::ConfigExt, config::AuthInfo};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_name,
    },
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
    sign::{CertifiedKey, SingleCertAndKey},
};
use secrecy::ExposeSecret;
use tower::BoxError;

use super::credential::Credential;

type Pem = Vec<u8>;

pub(super) fn configure(
    config: &Config,
    credential: Option<&Credential>,
) -> Result<ClientConfig, BoxError> {
    let mut anonymous = config.clone();
    anonymous.auth_info = AuthInfo::default();
    let mut tls = anonymous.rustls_client_config()?;
    if let Some((certificate, key)) = identity(&config.auth_info, credential)? {
        let chain: Vec<_> =
            CertificateDer::pem_slice_iter(&certificate).collect::<Result<_, _>>()?;
        if chain.is_empty() {
            return Err("the client certificate is not PEM".into());
        }
        let key = PrivateKeyDer::from_pem_slice(&key)
            .map_err(|_| "the client key is not an unencrypted PEM key")?;
        let key = tls.crypto_provider().key_provider.load_private_key(key)?;
        // This skips rustls's check of the client certificate, which fails on X.509 version 1, as MicroK8s issues.
        tls.client_auth_cert_resolver =
            Arc::new(SingleCertAndKey::from(CertifiedKey::new(chain, key)));
    }
    if let (Some(trusted), None, false) =
        (&config.root_cert, &config.root_cert_file, config.accept_invalid_certs)
    {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted.iter().map(|it| CertificateDer::from_slice(it)));
        let by_issuer = WebPkiServerVerifier::builder_with_provider(
            roots.into(),
            tls.crypto_provider().clone(),
        )
        .build()?;
        tls.dangerous()
            .set_certificate_verifier(Arc::new(Verifier { by_issuer, trusted: trusted.clone() }));
    }
    Ok(tls)
}

/// The client's certificate and key.
fn identity(
    user: &AuthInfo,
    credential: Option<&Credential>,
) -> Result<Option<(Pem, Pem)>, BoxError> {
    if let Some(Credential {
        client_certificate_data: Some(certificate),
        client_key_data: Some(key),
        ..
    }) = credential
    {
        return Ok(Some((certificate.clone().into(), key.clone().into())));
    }
    let certificate =
        load(user.client_certificate_data.as_deref(), user.client_certificate.as_deref())?;
    let key = load(
        user.client_key_data.as_ref().map(ExposeSecret::expose_secret),
        user.client_key.as_deref(),
    )?;
    match (certificate, key) {
        (Some(_), None) => Err("the client certificate has no key".into()),
        (certificate, key) => Ok(certificate.zip(key)),
    }
}

fn load(data: Option<&str>, file: Option<&str>) -> Result<Option<Pem>, BoxError> {
    Ok(match (data.filter(|it| !it.is_empty()), file.filter(|it| !it.is_empty())) {
        (Some(data), _) => Some(
            BASE64
                .decode(data.split_whitespace().collect::<String>())
                .map_err(|_| "a client certificate or key is not Base64")?,
        ),
        (None, Some(file)) => {
            Some(fs::read(file).map_err(|error| format!("cannot read {file}: {error}"))?)
        }
        (None, None) => None,
    })
}

/// Also accepts a server whose own certificate is among the trusted ones, as Go does.
#[derive(Debug)]
struct Verifier {
    by_issuer: Arc<WebPkiServerVerifier>,
    trusted: Vec<Vec<u8>>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.by_issuer.verify_server_cert(
            certificate,
            intermediates,
            name,
            ocsp_response,
            now,
        ) {
            // webpki checks the dates before it looks for the issuer or refuses a CA certificate, so they are valid.
            Err(Error::InvalidCertificate(
                CertificateError::UnknownIssuer | CertificateError::Other(_),
            )) if self.trusted.iter().any(|it| it[..] == certificate[..]) => {
                verify_server_name(&ParsedCertificate::try_from(certificate)?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.by_issuer.verify_tls12_signature(message, certificate, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.by_issuer.verify_tls13_signature(message, certificate, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.by_issuer.supported_verify_schemes()
    }
}
