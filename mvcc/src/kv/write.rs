use retcd_formats::etcdserverpb::{DeleteRangeRequest, PutRequest};
use retcd_formats::{KeyRange, LeaseId, Refusal, wire};

use super::Stamp;
use crate::{Fault, Leases, Result, Store, View};

impl Store {
    /// Appends a `PutResponse`.
    pub fn put(&mut self, request: &PutRequest, stamp: Stamp, out: &mut Vec<u8>) -> Result<()> {
        self.view.check_put(request, self.leases())?;
        self.put_in_txn(request, stamp, out)?;
        self.end_txn();
        Ok(())
    }

    /// Appends a `DeleteRangeResponse`.
    pub fn delete_range(
        &mut self,
        request: &DeleteRangeRequest,
        stamp: Stamp,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        self.delete_in_txn(request, stamp, out)?;
        self.end_txn();
        Ok(())
    }

    pub(super) fn put_in_txn(
        &mut self,
        request: &PutRequest,
        stamp: Stamp,
        out: &mut Vec<u8>,
    ) -> Result<(), Fault> {
        stamp.put_header(self.txn_revision(), out);
        let (mut kept_value, mut lease) = (None, LeaseId(request.lease));
        if (request.prev_kv || request.ignore_value || request.ignore_lease)
            && let Some(previous) = self.view.get(&request.key, self.view.revision)?
        {
            if request.prev_kv {
                wire::put_encoded(out, 2, previous.encoded);
            }
            kept_value = request.ignore_value.then(|| previous.fields.value.to_vec());
            if request.ignore_lease {
                lease = previous.fields.lease;
            }
        }
        self.write_value(&request.key, kept_value.as_deref().unwrap_or(&request.value), lease);
        Ok(())
    }

    pub(super) fn delete_in_txn(
        &mut self,
        request: &DeleteRangeRequest,
        stamp: Stamp,
        out: &mut Vec<u8>,
    ) -> Result<(), Fault> {
        let mut doomed = Vec::new();
        self.view.scan(
            KeyRange::new(&request.key, &request.range_end),
            self.view.revision,
            |key, record| {
                doomed.push((key.to_vec(), record));
                Ok(true)
            },
        )?;
        doomed.iter().for_each(|(key, _)| self.write_tombstone(key));
        stamp.put_header(self.view.revision, out);
        wire::put_int(out, 2, doomed.len() as i64);
        if request.prev_kv {
            for (_, record) in doomed {
                wire::put_encoded(out, 3, self.view.row(record)?.encoded);
            }
        }
        Ok(())
    }
}

impl View {
    pub(super) fn check_put(&self, request: &PutRequest, leases: &Leases) -> Result<(), Refusal> {
        if request.lease != 0 && !leases.contains(LeaseId(request.lease)) {
            return Err(Refusal::LeaseNotFound);
        }
        if (request.ignore_value || request.ignore_lease)
            && self.index.get(&request.key, self.revision).is_none()
        {
            return Err(Refusal::KeyNotFound);
        }
        Ok(())
    }
}
