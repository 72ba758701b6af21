//! Cipher suites whose transcript hash sees a hello as the client sent it, with its server name not hidden.

use std::sync::LazyLock;

use rustls::crypto::hash::{Context, Hash, HashAlgorithm, Output};
use rustls::crypto::{CipherSuiteCommon, aws_lc_rs};
use rustls::{SupportedCipherSuite, Tls12CipherSuite, Tls13CipherSuite};

use super::as_sent;

/// rustls wants suites that live for ever, so these are made once.
static SUITES: LazyLock<Vec<SupportedCipherSuite>> =
    LazyLock::new(|| aws_lc_rs::ALL_CIPHER_SUITES.iter().map(wrap).collect());

struct RestoringHash(&'static dyn Hash);

struct RestoringContext(Box<dyn Context>);

/// The same suite in all but its transcript hash.
pub fn restoring_suite(suite: SupportedCipherSuite) -> SupportedCipherSuite {
    *SUITES.iter().find(|restoring| restoring.suite() == suite.suite()).expect("every suite is wrapped")
}

fn wrap(suite: &SupportedCipherSuite) -> SupportedCipherSuite {
    let wrap_common = |common: &CipherSuiteCommon| CipherSuiteCommon {
        hash_provider: Box::leak(Box::new(RestoringHash(common.hash_provider))),
        ..*common
    };
    match *suite {
        SupportedCipherSuite::Tls12(suite) => {
            let wrapped = Tls12CipherSuite { common: wrap_common(&suite.common), ..*suite };
            SupportedCipherSuite::Tls12(Box::leak(Box::new(wrapped)))
        }
        SupportedCipherSuite::Tls13(suite) => {
            let wrapped = Tls13CipherSuite { common: wrap_common(&suite.common), ..*suite };
            SupportedCipherSuite::Tls13(Box::leak(Box::new(wrapped)))
        }
    }
}

impl Hash for RestoringHash {
    fn start(&self) -> Box<dyn Context> {
        Box::new(RestoringContext(self.0.start()))
    }

    fn hash(&self, messages: &[u8]) -> Output {
        self.0.hash(&as_sent(messages))
    }

    fn output_len(&self) -> usize {
        self.0.output_len()
    }

    fn algorithm(&self) -> HashAlgorithm {
        self.0.algorithm()
    }
}

impl Context for RestoringContext {
    fn fork_finish(&self) -> Output {
        self.0.fork_finish()
    }

    fn fork(&self) -> Box<dyn Context> {
        Box::new(RestoringContext(self.0.fork()))
    }

    fn finish(self: Box<Self>) -> Output {
        self.0.finish()
    }

    /// rustls hashes each message in one piece. If it ever did not, the two ends' hashes would differ, and the
    /// handshake would fail.
    fn update(&mut self, message: &[u8]) {
        self.0.update(&as_sent(message));
    }
}
