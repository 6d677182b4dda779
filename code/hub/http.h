// Requests to the hub, through libcurl. Redirects are followed, and the token goes only to the
// endpoint's own scheme, host and port.
#pragma once

#include "base/text.h"
#include "hub/environment.h"

enum { HTTP_OK = 200, HTTP_PARTIAL = 206, HTTP_NOT_FOUND = 404 };

// A header as the server sent it, without quotes; empty if it is absent or too long.
typedef struct {
    char text[80];
} HeaderValue;

typedef struct {
    long code;                                    // 0 if the connection failed, or broke
    HeaderValue commit, linked_etag, linked_size; // the first of each along the redirects
    HeaderValue etag, length, error_code;         // of the last answer
} HttpAnswer;

// Takes a part of a body, which belongs at `offset` in the file.
typedef struct {
    Status (*write)(void *context, int64_t offset, Text bytes);
    void *context;
} HttpSink;

// Keeps its connections between requests. Start from {.environment = ...}.
typedef struct {
    const HubEnvironment *environment;
    void *curl;
} Http;

void http_close(Http *http);

// `route` follows the endpoint. An answer of any code is a success, and so is a failed connection,
// which leaves its reason as the error message.

// Stops at a redirect that describes its file in full, whose code becomes HTTP_OK.
Status http_head(Http *http, const char *route, HttpAnswer *answer);

// Asks for the file from `offset` on. A server may send all of it.
Status http_get(Http *http, const char *route, int64_t offset, HttpSink sink, HttpAnswer *answer);
