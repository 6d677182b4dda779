#include "hub/http.h"

#ifdef OCTET_LIBCURL

#include "base/clock.h"
#include "base/interrupt.h"
#include "base/memory.h"
#include "base/size.h"

#include <curl/curl.h>
#include <inttypes.h>
#include <pthread.h>
#include <strings.h>

enum { MOST_REDIRECTS = 10, BUFFER_BYTES = 512 << 10 };

// "https://host:443"
typedef struct {
    char text[320];
} Origin;

typedef struct {
    CURL *curl;
    CURLU *url;
    Origin hub, origin; // of the endpoint, and of `url`
    const char *token;
    HttpAnswer *answer;
    HttpSink sink; // zeros for HEAD
    int64_t offset, received;
    Status sink_status;
    double most_silence, heard_at;
    char reason[CURL_ERROR_SIZE];
} Transfer;

static void take_header(Text line, const char *name, HeaderValue *value) {
    const size_t size = strlen(name);
    if (value->text[0] != '\0' || line.size < size || strncasecmp(line.bytes, name, size) != 0) {
        return;
    }
    Text text = text_after_spaces(text_slice(line, size, line.size));
    const size_t start = text_starts_with(text, text_of("W/\"")) ? 2 : 0; // a weak ETag
    text = text_slice(text, start, text.size);
    text = text_slice(text, text_starts_with(text, text_of("\"")), text.size);
    while (text.size > 0 && strchr(" \t\r\n\"", text.bytes[text.size - 1]) != NULL) {
        text.size--;
    }
    if (text.size < sizeof value->text) {
        memcpy(value->text, text.bytes, text.size);
        value->text[text.size] = '\0';
    }
}

static size_t on_header(const char *bytes, size_t size, size_t count, void *context) {
    Transfer *transfer = context;
    HttpAnswer *answer = transfer->answer;
    const Text line = {bytes, size * count};
    if (text_starts_with(line, text_of("HTTP/"))) {
        answer->etag = answer->length = answer->error_code = (HeaderValue){""};
    }
    take_header(line, "X-Repo-Commit:", &answer->commit);
    take_header(line, "X-Linked-Etag:", &answer->linked_etag);
    take_header(line, "X-Linked-Size:", &answer->linked_size);
    take_header(line, "ETag:", &answer->etag);
    take_header(line, "Content-Length:", &answer->length);
    take_header(line, "X-Error-Code:", &answer->error_code);
    return line.size;
}

// The body of a redirect or of an error is dropped, and does not count as a sign of life.
static size_t on_body(const char *bytes, size_t size, size_t count, void *context) {
    Transfer *transfer = context;
    const Text part = {bytes, size * count};
    long code = 0;
    curl_easy_getinfo(transfer->curl, CURLINFO_RESPONSE_CODE, &code);
    if (transfer->sink.write != NULL && (code == HTTP_OK || code == HTTP_PARTIAL)) {
        const int64_t start = code == HTTP_PARTIAL ? transfer->offset : 0;
        transfer->sink_status =
            transfer->sink.write(transfer->sink.context, start + transfer->received, part);
        transfer->received += (int64_t)part.size;
        transfer->heard_at = clock_seconds();
    }
    return transfer->sink_status == STATUS_OK ? part.size : 0;
}

// libcurl calls this at least once a second, and gives up if it is not 0.
static int on_tick(void *context, curl_off_t to_get, curl_off_t got, curl_off_t to_send,
                   curl_off_t sent) {
    (void)to_get, (void)got, (void)to_send, (void)sent;
    const Transfer *transfer = context;
    return interrupt_signal() != 0 || clock_seconds() - transfer->heard_at > transfer->most_silence;
}

// The origin is empty unless `url` is an address of HTTP or HTTPS.
static Status aim(Transfer *transfer, const char *url) {
    char *scheme = NULL;
    char *host = NULL;
    char *port = NULL;
    CURLU *parts = transfer->url;
    CURLUcode code = curl_url_set(parts, CURLUPART_URL, url, 0);
    code = code == CURLUE_OK ? curl_url_get(parts, CURLUPART_SCHEME, &scheme, 0) : code;
    code = code == CURLUE_OK ? curl_url_get(parts, CURLUPART_HOST, &host, 0) : code;
    code =
        code == CURLUE_OK ? curl_url_get(parts, CURLUPART_PORT, &port, CURLU_DEFAULT_PORT) : code;
    Origin *origin = &transfer->origin;
    if (code != CURLUE_OK || (strcmp(scheme, "https") != 0 && strcmp(scheme, "http") != 0) ||
        snprintf(origin->text, sizeof origin->text, "%s://%s:%s", scheme, host, port) >=
            (int)sizeof origin->text) {
        origin->text[0] = '\0';
    }
    curl_free(scheme);
    curl_free(host);
    curl_free(port);
    return code == CURLUE_OUT_OF_MEMORY ? FAILED("out of memory") : STATUS_OK;
}

// Only the options that copy a text can fail.
static Status configure(Transfer *transfer) {
    CURL *curl = transfer->curl;
    curl_easy_reset(curl);
    curl_easy_setopt(curl, CURLOPT_CURLU, transfer->url);
    curl_easy_setopt(curl, CURLOPT_NOBODY, (long)(transfer->sink.write == NULL));
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, (long)BUFFER_BYTES);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, transfer->reason);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, transfer);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, transfer);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_tick);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, transfer);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);

    const bool has_token =
        transfer->token != NULL && strcasecmp(transfer->origin.text, transfer->hub.text) == 0;
    if (has_token) {
        curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    }
    char range[32];
    snprintf(range, sizeof range, "%" PRId64 "-", transfer->offset);
    const struct {
        CURLoption option;
        const char *text;
    } texts[] = {{CURLOPT_USERAGENT, "octet/" OCTET_VERSION},
                 {CURLOPT_XOAUTH2_BEARER, has_token ? transfer->token : NULL},
                 {CURLOPT_RANGE, transfer->offset > 0 ? range : NULL},
                 {CURLOPT_CAINFO, getenv("SSL_CERT_FILE")},
                 {CURLOPT_CAPATH, getenv("SSL_CERT_DIR")}};
    for (int64_t i = 0; i < COUNT_OF(texts); i++) {
        const bool is_given = texts[i].text != NULL && texts[i].text[0] != '\0';
        if (is_given &&
            curl_easy_setopt(curl, texts[i].option, texts[i].text) == CURLE_OUT_OF_MEMORY) {
            return FAILED("out of memory");
        }
    }
    return STATUS_OK;
}

static Status perform(Transfer *transfer) {
    TRY(configure(transfer));
    transfer->heard_at = clock_seconds();
    transfer->answer->code = 0;
    const CURLcode code = curl_easy_perform(transfer->curl);
    TRY(transfer->sink_status);
    if (interrupt_signal() != 0 || code == CURLE_OUT_OF_MEMORY) {
        return FAILED("%s", interrupt_signal() != 0 ? "interrupted" : "out of memory");
    }
    if (code == CURLE_OK) {
        curl_easy_getinfo(transfer->curl, CURLINFO_RESPONSE_CODE, &transfer->answer->code);
    } else if (code == CURLE_ABORTED_BY_CALLBACK) {
        error_set("%s sent nothing for %g s", transfer->origin.text, transfer->most_silence);
    } else {
        error_set("the connection to %s failed: %s", transfer->origin.text,
                  transfer->reason[0] != '\0' ? transfer->reason : curl_easy_strerror(code));
    }
    return STATUS_OK;
}

static bool is_secure(const Origin *origin) {
    return text_starts_with(text_of(origin->text), text_of("https:"));
}

static Status follow(Transfer *transfer) {
    HttpAnswer *answer = transfer->answer;
    for (int redirects = 0; redirects <= MOST_REDIRECTS; redirects++) {
        TRY(perform(transfer));
        char *next = NULL;
        curl_easy_getinfo(transfer->curl, CURLINFO_REDIRECT_URL, &next);
        if (answer->code / 100 != 3 || next == NULL) {
            return STATUS_OK;
        }
        if (transfer->sink.write == NULL && answer->linked_etag.text[0] != '\0' &&
            answer->linked_size.text[0] != '\0') {
            answer->code = HTTP_OK;
            return STATUS_OK;
        }
        const Origin from = transfer->origin;
        TRY(aim(transfer, next));
        if (transfer->origin.text[0] == '\0' ||
            (is_secure(&from) && !is_secure(&transfer->origin))) {
            return FAILED("%s redirects to an address that is not %s", from.text,
                          is_secure(&from) ? "HTTPS" : "HTTP or HTTPS");
        }
    }
    return FAILED("%s redirects more than %d times", transfer->hub.text, MOST_REDIRECTS);
}

static Status start(Transfer *transfer, const char *endpoint, const char *route) {
    char *url;
    TRY(text_format(&url, "%s/%s", endpoint, route));
    const Status status = aim(transfer, url);
    free(url);
    TRY(status);
    if (transfer->origin.text[0] == '\0') {
        return BAD_INPUT("HF_ENDPOINT must be an address that starts with https:// or http://");
    }
    transfer->hub = transfer->origin;
    return follow(transfer);
}

// If this fails, so does curl_easy_init.
static void start_libcurl(void) {
    (void)curl_global_init(CURL_GLOBAL_DEFAULT);
}

static Status request(Http *http, const char *route, Transfer *transfer) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_libcurl);
    *transfer->answer = (HttpAnswer){0};
    transfer->curl = http->curl = http->curl != NULL ? http->curl : curl_easy_init();
    transfer->url = curl_url();
    transfer->token = http->environment->token;
    if (transfer->curl == NULL || transfer->url == NULL) {
        curl_url_cleanup(transfer->url);
        return FAILED("out of memory");
    }
    const Status status = start(transfer, http->environment->endpoint, route);
    curl_easy_reset(transfer->curl); // which points into `transfer`
    curl_url_cleanup(transfer->url);
    return status;
}

Status http_head(Http *http, const char *route, HttpAnswer *answer) {
    Transfer transfer = {.answer = answer, .most_silence = http->environment->look_up_seconds};
    return request(http, route, &transfer);
}

Status http_get(Http *http, const char *route, int64_t offset, HttpSink sink, HttpAnswer *answer) {
    Transfer transfer = {.answer = answer,
                         .sink = sink,
                         .offset = offset,
                         .most_silence = http->environment->download_seconds};
    return request(http, route, &transfer);
}

void http_close(Http *http) {
    curl_easy_cleanup(http->curl);
    http->curl = NULL;
}

#else

Status http_head(Http *http, const char *route, HttpAnswer *answer) {
    (void)http, (void)route;
    *answer = (HttpAnswer){0};
    error_set("this octet was built without libcurl, so only `hf download` can fill the cache");
    return STATUS_OK;
}

Status http_get(Http *http, const char *route, int64_t offset, HttpSink sink, HttpAnswer *answer) {
    (void)offset, (void)sink;
    return http_head(http, route, answer);
}

void http_close(Http *http) {
    (void)http;
}

#endif
