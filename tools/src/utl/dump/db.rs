use std::path::Path;

use retcd_bolt::ReadTx;
use retcd_formats::schema::{self, Bucket, Slot};
use retcd_formats::{FormatError, RowKey};

use super::{Output, file_record};
use crate::Result;
use crate::quote::Quoted;
use crate::value::{Record, Style, Value};

pub(super) fn dump(tx: &ReadTx, path: &Path, output: &mut Output) -> Result {
    let file = file_record(path).with("transaction", tx.id()).with("page_size", tx.page_size());
    output.line("file", file.with("bytes", tx.size_bytes()))?;
    tx.root().for_each(|entry| match tx.bucket(entry.key) {
        Ok(Some(bucket)) => dump_bucket(path, entry.key, bucket, output),
        Ok(None) => output.damage(format_args!("{}: {} is not a bucket", path.display(), Quoted(entry.key))),
        Err(cause) => output.damage(cause),
    })
}

fn dump_bucket(path: &Path, name: &[u8], bucket: retcd_bolt::Bucket, output: &mut Output) -> Result {
    let known = Bucket::named(name);
    let outcome = bucket.for_each(|row| match known.filter(|_| !row.is_bucket) {
        Some(known) => match decode(known, row.key, row.value) {
            Ok(record) => output.line(known.name(), record),
            Err(cause) => output.damage(format_args!(
                "{}: row {} of {}: {cause}",
                path.display(),
                Quoted(row.key),
                known.name()
            )),
        },
        None => {
            let value = if row.is_bucket { Value::Word("<bucket>".into()) } else { row.value.into() };
            output.line(
                "foreign",
                Record::default().with("bucket", name).with("key", row.key).with("value", value),
            )
        }
    });
    match outcome {
        // A bad page costs the rest of this bucket, but not the other buckets.
        Err(failure) if failure.exit == crate::Exit::Error => output.damage(failure.message),
        other => other,
    }
}

fn decode(bucket: Bucket, key: &[u8], value: &[u8]) -> Result<Record, FormatError> {
    let message = |name, encoded| Record::decode(name, encoded, Style::Inspection);
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    let is = |slot: Slot| slot.bucket == bucket && slot.key == key;
    let value = match bucket {
        Bucket::Key => {
            let RowKey { revision, tombstone } = RowKey::parse(key)?;
            let place = Record::default().with("revision", revision.main).with("sub", revision.sub);
            let place = if tombstone { place.with("deleted", true) } else { place };
            return Ok(place.and(message("mvccpb.KeyValue", value)?));
        }
        Bucket::Lease => return message("leasepb.Lease", value),
        Bucket::Alarm => return message("etcdserverpb.AlarmMember", key),
        Bucket::AuthUsers => return message("authpb.User", value),
        Bucket::AuthRoles => return message("authpb.Role", value),
        _ if is(schema::CONSISTENT_INDEX) || is(schema::TERM) || is(schema::AUTH_REVISION) => {
            schema::parse_u64(value)?.into()
        }
        _ if is(schema::SCHEDULED_COMPACTION) || is(schema::FINISHED_COMPACTION) => {
            RowKey::parse(value)?.revision.main.into()
        }
        _ if is(schema::AUTH_ENABLED) => Value::Bool(value == [1]),
        _ => Value::Text(text(value)),
    };
    Ok(Record::default().with("name", text(key)).with("value", value))
}
