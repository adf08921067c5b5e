//! Renews the uplink's certificate. The private key is made here, and only its request goes up.

use std::ops::Range;
use std::time::Duration;

use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};

use super::queue::Ending;
use super::{Failure, Worker};
use crate::config::read_regular;
use crate::manage::changes::{Changes, Replacement};
use crate::manage::loading::{Board, hash_of_certificate};
use crate::manage::{Trial, store};
use crate::source::scalar::DAY;
use crate::wire::JobState;
use crate::{clock, tls};

/// How often the certificate is looked at. The wall clock may be set at any time.
const CHECK_PERIOD: Duration = Duration::from_hours(1);

impl Worker<'_> {
    /// A request in PEM for a certificate with the gateway's id as its common name. Its key stays
    /// the same until a certificate for it has been kept.
    pub(super) async fn signing_request(&self) -> Result<String, Failure> {
        let config = self.gateway.config();
        if !config.uplink.as_ref().is_some_and(|uplink| uplink.broker.url.tls) {
            return Err("a certificate needs an uplink.url with mqtts://".into());
        }
        if self.jobs.state.borrow().next_key.is_none() {
            let pem = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?.serialize_pem();
            let name = store::stored_name(pem.as_bytes(), false);
            let file = vec![(name.clone(), pem.into())];
            self.commit(file, &mut |state| _ = state.next_key.get_or_insert(name.clone())).await?;
        }
        let (_, pem) = self.next_key().await?;
        let mut params = CertificateParams::default();
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::CommonName, &config.gateway.id);
        Ok(params.serialize_request(&KeyPair::from_pem(str::from_utf8(&pem)?)?)?.pem()?)
    }

    /// The stored name and the text of the key that waits for its certificate.
    async fn next_key(&self) -> Result<(String, Vec<u8>), Failure> {
        let name = self.jobs.state.borrow().next_key.clone();
        let name = name.ok_or("the gateway has made no request that this could answer")?;
        let file = name.clone();
        let pem = self.on_disk(move |disk| Ok(store::read(disk, &file)?)).await?;
        if store::stored_name(&pem, false) != name {
            self.commit(Vec::new(), &mut |state| state.next_key = None).await?;
            return Err("the new key is damaged; ask again, and another is made".into());
        }
        Ok((name, pem))
    }

    pub(super) async fn replace_certificate(
        &self,
        id: u64,
        chain: String,
    ) -> Result<Ending, Failure> {
        let (key, pem) = self.next_key().await?;
        tls::identity(chain.as_bytes(), &pem)?;
        let (path, mut changes) =
            (self.jobs.path.clone(), self.jobs.state.borrow().changes.clone());
        let configured = Changes { certificate: None, ..changes.clone() };
        let hash = move |_: &_| Ok(hash_of_certificate(&Board::load(&path)?.with(&configured)?.0));
        let certificate = Replacement {
            stored: store::stored_name(chain.as_bytes(), false),
            size: chain.len() as u64,
            replaces: self.on_disk(hash).await?,
        };
        self.commit(vec![(certificate.stored.clone(), chain.into())], &mut |_| {}).await?;
        changes.certificate = Some((certificate, key));
        let trial = Trial { kind: "certificate".into(), changes, ..Trial::default() };
        Box::pin(self.try_out(id, trial, Duration::ZERO)).await
    }

    /// Asks upstream for a certificate when one is due, and again until it has come. This future
    /// never completes.
    pub(super) async fn ask_for_certificates(&self) {
        let mut configs = self.gateway.config.subscribe();
        loop {
            let validity = self.validity();
            let config = self.gateway.config();
            let lacks_own = self.jobs.state.borrow().changes_in_force().certificate.is_none();
            let must_enrol = config.manage.as_ref().is_some_and(|it| it.enrol && lacks_own);
            let now = clock::unix_ms() as u64 / 1000;
            let is_due = validity.as_ref().is_some_and(|it| now >= renewal_time(it));
            // A short-lived certificate gets several tries in its last third.
            let pause = validity.map_or(DAY, |it| {
                Duration::from_secs(it.end.saturating_sub(it.start) / 10)
                    .clamp(Duration::from_secs(1), DAY)
            });
            if config.manage.is_some() && (must_enrol || is_due) {
                self.ask(if must_enrol { "to enrol" } else { "to renew" }).await;
                let _ = tokio::time::timeout(pause, self.request_replaced.notified()).await;
            } else {
                let _ = tokio::time::timeout(pause.min(CHECK_PERIOD), configs.changed()).await;
            }
        }
    }

    async fn ask(&self, why: &str) {
        match self.signing_request().await {
            Ok(request) => {
                log::info!("jobs: the gateway asks for a certificate, {why}");
                let mut result = self.result(0, "certificate_request", JobState::Requested, why);
                result.request = Some(request);
                // It is retained, because the vendor may answer requests only now and then.
                self.publish(result.encode(), true).await;
            }
            Err(error) => log::warn!("jobs: a certificate cannot be asked for: {error}"),
        }
    }

    /// When the certificate that the uplink shows is valid.
    fn validity(&self) -> Option<Range<u64>> {
        let config = self.gateway.config();
        tls::validity(&read_regular(config.uplink.as_ref()?.broker.files.cert.as_ref()?)?)
    }
}

/// The start of a certificate's last third.
fn renewal_time(validity: &Range<u64>) -> u64 {
    validity.end - validity.end.saturating_sub(validity.start) / 3
}
