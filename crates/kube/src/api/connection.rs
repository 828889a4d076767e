//! Puts a client together from kube's layers. kube's own builder takes neither TLS settings nor a credential.

use std::error::Error;

use http::{HeaderValue, Request, Uri, header::AUTHORIZATION};
use hyper::rt::{Read, Write};
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::{
    client::{
        legacy::{
            self,
            connect::{
                Connection, HttpConnector,
                proxy::{SocksV5, Tunnel},
            },
        },
        proxy::matcher::Matcher,
    },
    rt::{TokioExecutor, TokioTimer},
};
use kube::{
    Client, Config,
    client::{Body, ConfigExt, retry::RetryPolicy},
    config::ExecConfig,
};
use rustls::ClientConfig;
use tower::{BoxError, Service, ServiceBuilder};

use super::{credential::Credential, tls};
use crate::util::detached;

/// It blocks while it runs the kubeconfig's credential plugin.
pub(super) fn build(mut config: Config) -> Result<Client, BoxError> {
    // It fails only if this has been done before.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    // kubectl sends no credential in the clear either.
    if config.cluster_url.scheme_str() == Some("http") {
        config.auth_info = Default::default();
    }
    let user = &mut config.auth_info;
    let has_own_token = user.token.is_some() || user.token_file.is_some();
    let plugin = user.exec.take().filter(|_| !has_own_token);
    let credential = plugin.as_ref().map(Credential::of).transpose()?;
    let parts = ClientParts { tls: tls::configure(&config, credential.as_ref())?, plugin, config };

    let mut direct = HttpConnector::new();
    direct.enforce_http(false);
    direct.set_connect_timeout(parts.config.connect_timeout);
    let Some(proxy) = parts.config.proxy_url.clone() else { return parts.over(direct) };
    match proxy.scheme_str() {
        Some("socks5" | "socks5h") => parts.over(SocksV5::new(proxy, direct)),
        Some("http" | "https") => {
            let secured = HttpsConnectorBuilder::new()
                .with_tls_config(parts.tls.clone())
                .https_or_http()
                .enable_http1();
            let mut tunnel = Tunnel::new(proxy.clone(), secured.wrap_connector(direct));
            let route = Matcher::builder()
                .all(proxy.to_string())
                .build()
                .intercept(&parts.config.cluster_url);
            if let Some(password) = route.as_ref().and_then(|it| it.basic_auth()) {
                tunnel = tunnel.with_auth(password.clone());
            }
            parts.over(tunnel)
        }
        _ => Err("the proxy's scheme is none of http, https and socks5".into()),
    }
}

struct ClientParts {
    config: Config,
    tls: ClientConfig,
    plugin: Option<ExecConfig>,
}

impl ClientParts {
    fn over<C>(self, connector: C) -> Result<Client, BoxError>
    where
        C: Service<Uri> + Clone + Send + Sync + 'static,
        C::Response: Connection + Read + Write + Send + Unpin,
        C::Future: Send,
        C::Error: Error + Send + Sync,
    {
        let Self { config, tls, plugin } = self;
        let mut secured = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
        if let Some(name) = config.tls_server_name.clone() {
            secured =
                secured.with_server_name_resolver(FixedServerNameResolver::new(name.try_into()?));
        }
        let connector = secured.enable_http1().wrap_connector(connector);
        let http = legacy::Builder::new(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .build::<_, Body>(connector);
        let service = ServiceBuilder::new()
            .layer(config.base_uri_layer())
            .retry(RetryPolicy::server_retry())
            .option_layer(config.auth_layer()?)
            .layer(config.extra_headers_layer()?)
            .filter_async(move |request| authorize(request, plugin.clone()))
            .service(http);
        Ok(Client::new(service, config.default_namespace))
    }
}

async fn authorize(
    mut request: Request<Body>,
    plugin: Option<ExecConfig>,
) -> Result<Request<Body>, BoxError> {
    let Some(plugin) = plugin else { return Ok(request) };
    let credential =
        detached(move || Credential::of(&plugin)).await.ok_or("no thread could be started")??;
    if let Some(token) = credential.token {
        let mut value = HeaderValue::try_from(format!("Bearer {token}"))?;
        value.set_sensitive(true);
        request.headers_mut().insert(AUTHORIZATION, value);
    }
    Ok(request)
}
